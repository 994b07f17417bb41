"""y0 = x + 1 behind kserve's Python server, with its logs off. The argument is the port."""

import logging
import sys

import kserve
import uvicorn


class LoopbackConfig(uvicorn.Config):
    """kserve has no option for its address, and would listen on all."""

    def __init__(self, app, **options):
        super().__init__(app, **{**options, "host": "127.0.0.1", "access_log": False})


class Tiny(kserve.Model):
    async def predict(self, payload, headers=None, response_headers=None):
        y = payload.inputs[0].as_numpy() + 1
        output = kserve.InferOutput("y0", list(y.shape), "FP32", y.ravel().tolist())
        return kserve.InferResponse(payload.id or "", self.name, [output])


if __name__ == "__main__":
    uvicorn.Config = LoopbackConfig
    logging.disable(logging.INFO)
    model = Tiny("tiny")
    model.ready = True
    kserve.ModelServer(http_port=int(sys.argv[1]), enable_grpc=False, enable_latency_logging=False).start([model])
