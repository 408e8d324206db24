"""An asyncio service on loopback: send it a line of text, and get back a line of JSON.

    pip install ".[cpu,hub]" "tokenizers>=1"
    python examples/embedding_service.py          # serves some clients of its own, and exits
    python examples/embedding_service.py 8000     # serves on that port until Ctrl-C

Each request runs one sentence. The pool merges those that arrive together.
"""

import asyncio
import json
import sys
from contextlib import closing, suppress

import numpy as np

import minilm
import ortkit

HOST = "127.0.0.1"
DEADLINE_SECONDS = 30
OPTIONS = ortkit.Options(
    pool_size=2,
    batching=ortkit.Batching(max_batch=8, pad={"sequence_length": 0}),
    queue_size=256,
    overload="error",  # a client can retry, or go elsewhere, sooner than it could be served
)


class Service:
    def __init__(self, pool):
        self.pool = pool
        self.tokenizer = minilm.load_tokenizer()

    async def answer(self, text):
        feeds = minilm.tokenize(self.tokenizer, [text])
        try:
            outputs = await self.pool.run_async(feeds, timeout=DEADLINE_SECONDS)
        except ortkit.OrtkitError as error:  # overloaded, too late, or refused by the model
            return {"error": str(error)}
        return {"embedding": minilm.vectors(feeds, outputs)[0].tolist()}

    async def talk(self, reader, writer):
        # A ValueError is a line beyond the reader's limit of 64 KiB.
        with closing(writer), suppress(ConnectionError, ValueError):
            async for line in reader:
                answer = await self.answer(line.decode(errors="replace").strip())
                writer.write(json.dumps(answer).encode() + b"\n")
                await writer.drain()


async def ask(port, text):
    reader, writer = await asyncio.open_connection(HOST, port)
    with closing(writer):
        writer.write(text.encode() + b"\n")
        return json.loads(await reader.readline())["embedding"]


async def show_it_working(port, pool):
    texts = ["Why do I lie awake at night?", *minilm.sentences()]
    query, *others = np.array(await asyncio.gather(*(ask(port, text) for text in texts)))
    print(f"Nearest to {texts[0]!r}: {texts[1 + np.argmax(np.dot(others, query))]}")
    stats = pool.stats()
    print(f"Answered {stats.completed} requests. Runs by batch size: {stats.batch_sizes}")


async def main(port):
    with ortkit.Engine() as engine:
        pool = engine.pool(minilm.MODEL, OPTIONS)
        async with await asyncio.start_server(Service(pool).talk, HOST, port) as server:
            if port:
                print(f"Serving on {HOST}:{port}", flush=True)
                await server.serve_forever()
            await show_it_working(server.sockets[0].getsockname()[1], pool)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 0))
