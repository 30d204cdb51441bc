name: starter                       # also the consumer group
kafka:
  brokers: ${KAFKA_BROKERS:-localhost:9092}
plugins: [my_ops.py]

# To run a model, name it here and add a node with `op: infer` and `config: {model: mine}`.
# models:
#   mine: {source: model.onnx}

workflows:
  direction:
    inputs:
      x: {dtype: float32, shape: [3]}
    nodes:
      clipped:
        op: clip                    # from my_ops.py
        reads: {x: request.x}
        config: {limit: 4.0}
      unit:
        op: normalize
        reads: {x: clipped.y}
    outputs:
      direction: unit.y

endpoints:
  direction:
    workflow: direction
