from headrace.schemas.service.service import Service


def variant(name):
    """With the default settings."""
    workflow = {"inputs": {"x": "int8"}, "nodes": {"n": {"op": "o", "reads": "request"}}, "outputs": {"y": "n.y"}}
    endpoint = {"workflow": "w", "variants": {name: {}}}
    return (
        Service.from_dict({"name": "s", "workflows": {"w": workflow}, "endpoints": {"e": endpoint}})
        .endpoint("e")
        .variant(name)
    )
