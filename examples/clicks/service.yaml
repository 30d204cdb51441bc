# Click-through prediction from 13 dense and 26 sparse features.
name: clicks
kafka:
  brokers: ${KAFKA_BROKERS:-localhost:9092}

models:
  ranker:
    source: models/ranker  # a folder of versions

tables:
  features:
    source: ${CLICKS_TABLE:-models/features}  # a folder for RocksDB, or redis://HOST:PORT

# The ranker was trained on this table's vectors. Add 2/model.onnx and load the table again while it runs, in either
# order: both go live once both are there.
together:
  - [ranker, features]

workflows:
  predict:
    inputs:
      dense: {dtype: float32, shape: [13]}
      sparse: {dtype: int64, shape: [26]}
    nodes:
      vectors:
        op: lookup
        reads: {ids: request.sparse}
        config: {table: features}
      ranker:
        op: infer
        reads: {dense: request.dense, vectors: vectors.y}
        config: {model: ranker}
      odds:
        op: sigmoid
        reads: {x: ranker.logit}
    outputs:
      click: odds.y

endpoints:
  predict:
    workflow: predict
