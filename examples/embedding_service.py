"""A FastAPI service that turns texts into vectors. The pool merges requests that arrive together.

pip install ".[cpu,hub,metrics]" "tokenizers>=1" fastapi uvicorn
python examples/embedding_service.py --port 8000
curl localhost:8000/embed --header 'Content-Type: application/json' --data '{"texts": ["Hi"]}'

It also has GET /ready, GET /metrics and POST /reload. Nothing here checks who is calling, so keep
the last two away from the public.
"""

import argparse
import asyncio
import logging
from contextlib import asynccontextmanager, suppress
from typing import Annotated

import uvicorn
from fastapi import FastAPI, HTTPException, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from pydantic import BaseModel, Field

import minilm
import ortkit
from ortkit.metrics import PoolCollector

DEADLINE_SECONDS = 30
OPTIONS = ortkit.Options(
    pool_size=2,
    batching=ortkit.Batching(max_batch=8, pad={"sequence_length": 0}, split=True),
    queue_size=256,
    overload="error",  # a client can retry, or go elsewhere, sooner than it could be served
)
# The first match wins. A text that is too long is both an InputError and a RunError.
STATUSES = {
    ortkit.InputError: 422,
    ortkit.OverloadedError: 503,
    ortkit.ClosedError: 503,
    ortkit.DeadlineError: 504,
    ortkit.OrtkitError: 500,
}
log = logging.getLogger("embedding_service")


class Texts(BaseModel):
    texts: list[Annotated[str, Field(max_length=10_000)]] = Field(min_length=1, max_length=64)


def create_app(pool, model):
    tokenizer = minilm.load_tokenizer(truncate=False)
    registry = CollectorRegistry()
    registry.register(PoolCollector({"embeddings": pool}))
    is_warm = asyncio.Event()

    async def warm_up():
        try:
            await asyncio.to_thread(pool.warmup)
            is_warm.set()
        except ortkit.OrtkitError as error:
            log.error("Not ready: %s", error)

    @asynccontextmanager
    async def lifespan(_):
        warming = asyncio.create_task(warm_up())
        yield
        await asyncio.to_thread(pool.close)  # answers every request that was already taken
        await warming

    handlers = {ortkit.OrtkitError: on_pool_error, RequestValidationError: on_bad_body}
    app = FastAPI(lifespan=lifespan, exception_handlers=handlers)

    @app.post("/embed")
    async def embed(body: Texts):
        feeds = await asyncio.to_thread(minilm.tokenize, tokenizer, body.texts)
        outputs = await pool.run_async(feeds, timeout=DEADLINE_SECONDS)
        return JSONResponse({"embeddings": minilm.vectors(feeds, outputs).tolist()})

    @app.get("/ready")
    async def ready():
        return JSONResponse({"ready": is_warm.is_set()}, 200 if is_warm.is_set() else 503)

    @app.get("/metrics")
    async def metrics():
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.post("/reload")
    def reload():
        """Load the model's file again. Callers cannot name another."""
        try:
            pool.reload(model)
        except ortkit.OrtkitError as error:
            raise HTTPException(500, f"The old model is still serving. {error}") from error
        return {"reloaded": True}

    return app


async def on_pool_error(_, error):
    status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    if status == 500:
        log.error("A request failed: %s", error)
    headers = {"Retry-After": "1"} if status == 503 else None
    return JSONResponse({"detail": str(error)}, status, headers)


async def on_bad_body(_, error):
    """FastAPI's own answer repeats the body, and fails on text that is not valid Unicode."""
    faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    return JSONResponse({"detail": "; ".join(faults)}, 422)


def main():
    parser = argparse.ArgumentParser(description="Serve MiniLM's sentence vectors over HTTP.")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--model", default=minilm.MODEL, help="MiniLM, or a faster form of it")
    parser.add_argument("--options", help="an Options file, in place of this script's settings")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    logging.getLogger("ortkit").setLevel(logging.INFO)
    options = ortkit.Options.load(arguments.options) if arguments.options else OPTIONS
    with suppress(KeyboardInterrupt), ortkit.Engine() as engine:
        app = create_app(engine.pool(arguments.model, options), arguments.model)
        uvicorn.run(app, host=arguments.host, port=arguments.port, access_log=False)


if __name__ == "__main__":
    main()
