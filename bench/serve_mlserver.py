"""y0 = x + 1 behind MLServer, with its logs, metrics and worker pool off. The argument is the port."""

import asyncio
import sys

import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Tiny(MLModel):
    async def predict(self, payload):
        y = NumpyCodec.decode_input(payload.inputs[0]) + 1
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y0", y)])


async def serve(port):
    settings = Settings(
        host="127.0.0.1", http_port=port, grpc_port=0, debug=False, parallel_workers=0, metrics_endpoint=None
    )
    await MLServer(settings).start([ModelSettings(name="tiny", implementation=Tiny)])


if __name__ == "__main__":
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    asyncio.run(serve(int(sys.argv[1])))
