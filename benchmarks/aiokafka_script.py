"""The peer: a careful batched script on aiokafka. It commits only what the broker has acknowledged.

Usage: BROKERS NAME WORKLOAD MODEL STYLE. The style `send` publishes with `producer.send`. The style `batches`
goes further than most would: it fills Kafka batches by hand, as Headrace does.
"""

import gc
import sys

import msgpack
import numpy as np
import onnxruntime
import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from tests.support import minilm


def scorer(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)

    def run(requests):
        x = np.frombuffer(b"".join([request["inputs"]["x"] for request in requests]), np.float32)
        return session.run(None, {"x": x.reshape(len(requests), 32)})[0]

    return "score", run


def embedder(model):
    session, tokenizer = onnxruntime.InferenceSession(model), minilm.load_tokenizer(minilm.files()[1])

    def run(requests):
        rows = [one.ids for one in tokenizer.encode_batch_fast([request["inputs"]["text"] for request in requests])]
        order = np.argsort([len(row) for row in rows])
        vectors = np.empty((len(rows), 384), np.float32)
        for start in range(0, len(rows), 16):
            feed = minilm.pad([rows[index] for index in order[start : start + 16]])
            vectors[order[start : start + 16]] = minilm.pool(session.run(None, feed)[0], feed["attention_mask"])
        return vectors

    return "embedding", run


async def publish_each(producer, topic, partition, records, values):
    return [
        await producer.send(topic, value, record.key, partition) for record, value in zip(records, values, strict=True)
    ]


async def publish_batches(producer, topic, partition, records, values):
    sent, batch = [], producer.create_batch()
    for record, value in zip(records, values, strict=True):
        if batch.append(key=record.key, value=value, timestamp=None) is None:
            sent.append(await producer.send_batch(batch, topic, partition=partition))
            batch = producer.create_batch()
            batch.append(key=record.key, value=value, timestamp=None)
    return [*sent, await producer.send_batch(batch, topic, partition=partition)]


async def main(brokers, name, workload, model, style):
    output, run = {"scorer": scorer, "minilm": embedder}[workload](model)
    publish = {"send": publish_each, "batches": publish_batches}[style]
    consumer = AIOKafkaConsumer(
        f"{name}.requests",
        bootstrap_servers=brokers,
        group_id=name,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
    )
    producer = AIOKafkaProducer(bootstrap_servers=brokers, enable_idempotence=True, max_batch_size=1_000_000)
    pack = msgpack.Packer().pack
    gc.freeze()
    gc.set_threshold(200_000)
    async with producer, consumer:
        while True:
            fetched = await consumer.getmany(timeout_ms=100, max_records=4096 if workload == "scorer" else 512)
            sent = []
            for partition, records in fetched.items():
                requests = [msgpack.unpackb(record.value) for record in records]
                rows = run(requests)
                shape, data, size = rows.shape[1:], rows.tobytes(), rows[0].nbytes
                values = [
                    pack(
                        {
                            "id": one["id"],
                            "outputs": {output: {"dtype": "float32", "shape": shape, "data": data[at : at + size]}},
                        }
                    )
                    for one, at in zip(requests, range(0, len(data), size), strict=True)
                ]
                sent += await publish(producer, f"{name}.results", partition.partition, records, values)
            if fetched:
                await producer.flush()
                for acknowledgement in sent:
                    await acknowledgement
                await consumer.commit()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
