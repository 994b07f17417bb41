"""IR files spelled out by hand, so that the reader is tested against something other than the writer."""

from twinfer.runtime.ir.reader import read_model


def layer(number, kind, data="", inputs=0, outputs=1, *, opset="opset1", names="", own="", inside="", port=""):
    """Named after its type and id. Input ports have the ids 0, 1, ... and output ports 10, 11, ..."""
    fed = "".join(f'<port id="{n}"/>' for n in range(inputs))
    given = "".join(f'<port id="{10 + n}" precision="FP32" names="{names}">{port}</port>' for n in range(outputs))
    return (
        f'<layer id="{number}" name="{kind.lower()}{number}" type="{kind}" version="{opset}" {own}>'
        f"<data {data}/><input>{fed}</input><output>{given}</output>{inside}</layer>\n"
    )


def parameter(number, shape="2", dtype="f32", **options):
    return layer(number, "Parameter", f'shape="{shape}" element_type="{dtype}"', **options)


def const(number, dtype="f32", shape="2", offset=0, size=8):
    return layer(number, "Const", f'element_type="{dtype}" shape="{shape}" offset="{offset}" size="{size}"')


def result(number, **options):
    return layer(number, "Result", inputs=1, outputs=0, **options)


def graph(layers, feeds):
    """`feeds` lists the producers of each layer's operands: an id, or an id and the position of an output."""
    edges = ""
    for consumer, producers in feeds.items():
        for port, producer in enumerate(producers):
            start, position = producer if isinstance(producer, tuple) else (producer, 0)
            edges += (
                f'<edge from-layer="{start}" from-port="{10 + position}" to-layer="{consumer}" to-port="{port}"/>\n'
            )
    return f"<layers>\n{''.join(layers)}</layers>\n<edges>\n{edges}</edges>\n"


def net(layers, feeds, version=11, after=""):
    return f'<?xml version="1.0"?>\n<net name="example" version="{version}">\n{graph(layers, feeds)}{after}</net>\n'


def read(folder, text, weights=None):
    (folder / "model.xml").write_bytes(text if isinstance(text, bytes) else text.encode())
    if weights is not None:
        (folder / "model.bin").write_bytes(weights)
    return read_model(folder / "model.xml")


ADDING = net([parameter(0, names="größe"), const(1), layer(2, "Add", inputs=2), result(3)], {2: [0, 1], 3: [2]})
"""Adds the two f32 values in its bin to its input."""
