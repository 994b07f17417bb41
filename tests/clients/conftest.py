import pytest
from server_process import Server, until

ECHO = """<net name="echo" version="11"><layers>
<layer id="0" name="x" type="Parameter" version="opset1"><data shape="..." element_type="{}"/>
<output><port id="0" names="x"/></output></layer>
<layer id="1" name="y" type="Result" version="opset1" output_names="y"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("server") / "models", "--examples", "--device", "REF", "--grpc-port", "0"
    ) as server:
        until(lambda: server.client.get("/v2/health/ready").is_success)
        yield server


@pytest.fixture
def echo_xml():
    return lambda element_type: ECHO.format(element_type).encode()


@pytest.fixture
def echo(server, echo_xml):
    """Uploads a model that hands back a tensor of this IR type, and gives its name."""

    def upload(element_type):
        name = f"echo {element_type}"
        server.client.post(f"/v2/models/{name}/versions", files={"xml": echo_xml(element_type)}).raise_for_status()
        return name

    return upload
