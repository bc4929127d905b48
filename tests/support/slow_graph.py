"""The graph with engines that rest in each step, so that a tiny model's streams last a while."""

import time

from deployments import app
from tests.support.cpu_generators import CpuGenerator


class Braked(CpuGenerator):
    async def __init__(self, *arguments):
        from octavo.engine.core import Engine

        step = Engine.step
        Engine.step = lambda engine: time.sleep(0.03) or step(engine)
        await super().__init__(*arguments)


def build(args):
    app.Generator = Braked
    return app.build(args)
