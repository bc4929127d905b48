"""The application with engines that sleep in each step, so that a tiny model's streams last."""

import time

from deployments import app
from tests.support.cpu_generators import CpuGenerator


class SlowGenerator(CpuGenerator):
    async def __init__(self, *arguments):
        from octavo.engine.core import Engine

        step = Engine.step
        Engine.step = lambda engine: time.sleep(0.03) or step(engine)
        await super().__init__(*arguments)


def build(args):
    app.Generator = SlowGenerator
    return app.build(args)
