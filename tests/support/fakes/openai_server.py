"""A small OpenAI-compatible server on loopback, whose answers a test writes."""

import asyncio
import json
import threading
import time

from aiohttp import web

DONE = b"data: [DONE]\n\n"


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


TOKEN = event(choices=[{"text": "a", "finish_reason": None}], usage=None)
FINISH = event(choices=[{"text": "", "finish_reason": "length"}])


def usage(prompt, output):
    return event(choices=[], usage={"prompt_tokens": prompt, "completion_tokens": output})


def answer(body):
    return [TOKEN, FINISH, usage(len(body.get("prompt", "")), body["max_tokens"]), DONE]


class Server:
    """`script(number, body)` gives a response, or steps: bytes to send, seconds to wait, or None to drop."""

    def __init__(self):
        self.script = lambda number, body: answer(body)
        self.models, self.adapters, self.key = ["scripted"], [], None
        self.bodies, self.routes, self.times = [], [], []
        self.in_flight = self.peak = 0
        app = web.Application(client_max_size=1 << 24, middlewares=[self._authorize])
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/{route:.*}", self._generate)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @web.middleware
    async def _authorize(self, request, handler):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.Response(status=401)
        return await handler(request)

    async def _models(self, request):
        adapters = [{"id": name, "parent": self.models[0]} for name in self.adapters]
        return web.json_response({"data": adapters + [{"id": name} for name in self.models]})

    async def _generate(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.routes.append(request.path)
        self.times.append(time.perf_counter())
        steps = self.script(len(self.bodies) - 1, body)
        if isinstance(steps, web.Response):
            return steps
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        for step in steps:
            if step is None:
                request.transport.close()
            elif isinstance(step, bytes):
                await reply.write(step)
            else:
                await asyncio.sleep(step)
        self.in_flight -= 1
        return reply
