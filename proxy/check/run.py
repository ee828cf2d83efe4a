"""Opens the models as the proxy would, and runs the checks that apply to them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import NamedTuple

from proxy.check import checks
from proxy.check.findings import Finding
from proxy.check.sample import Subject
from proxy.config.settings import Settings
from proxy.models.adapters import beside
from proxy.models.mirror import mirror_behind
from scorer.addresses import parse_address
from scorer.errors import LoadError
from scorer.identity import Adapter
from scorer.opening import names
from scorer.opening.opener import open_model
from scorer.options import ScorerOptions
from scorer.server.client import Client
from scorer.server.props import Props
from scorer.worker.local import LocalModel


class Target(NamedTuple):
    file: str | None
    url: str | None
    key: str | None
    name: str | None  # of a router's model


async def findings(target: Target, settings: Settings) -> AsyncIterator[Finding]:
    options, adapters = None, tuple[Adapter, ...]()
    if target.file:
        found = await asyncio.to_thread(names.find, target.file)
        options = ScorerOptions.of(found.path, settings.scorer, settings.add_bos)
        adapters = tuple(Adapter.of(*scaled) for scaled in found.adapters.items())
    async with AsyncExitStack() as stack:
        subjects, server = [], None
        if target.url:
            arguments = {"api_key": target.key, "name": target.name}
            opened = await open_model(stack, target.url, settings.add_bos, arguments)
            server = await Subject.of(opened.model, opened.adapters)
            client = Client(parse_address(target.url).root, target.key, target.name)
            stack.push_async_callback(client.close)
            props = Props.parse(await client("/props"))
            summary = f"llama-server {props.build} gives raw scores, on {props.slots} slots"
            figures = {"build": props.build, "slots": props.slots, "context": props.n_ctx}
            yield Finding("server", "pass", summary, "", figures)
            if options:
                options = await asyncio.to_thread(_mirrored, options, settings, target.url, props)
                adapters = tuple(beside(options.files[0].path, each) for each in opened.adapters)
        if options:
            stack.push_async_callback((model := LocalModel(options)).close)
            subjects.append(local := await Subject.of(model, adapters))
            yield checks.devices(local, options)
            async for finding in _accuracy(local, options):
                yield finding
            for name, spans in local.questions().items():
                yield await checks.repeatability(local, f"repeatability, {name}", spans)
            if server:
                yield await checks.agreement(local, options, server)
        if server:
            subjects.append(server)
            spans = next(iter(server.questions().values()))
            yield await checks.repeatability(server, "repeatability, server engine", spans)
        if not (options and server):
            summary = "this needs both a GGUF and a llama-server"
            yield Finding("agreement", "skip", summary, "give both: MODEL --server URL.")
        async for finding in checks.speed(subjects):
            yield finding


def _mirrored(options: ScorerOptions, settings: Settings, url: str, props: Props) -> ScorerOptions:
    """The options with llama-server's cache types, RoPE and devices, where those can be read."""
    file = options.files[0]
    mirror = mirror_behind(parse_address(url), settings, props, file)
    return ScorerOptions.of(file.path, mirror.settings, settings.add_bos, mirror.server)


async def _accuracy(local: Subject, options: ScorerOptions) -> AsyncIterator[Finding]:
    if not ((info := local.model.describe().info) and info.gpu_layers):
        yield Finding("accuracy", "skip", "no device is in use that could be compared with the CPU")
        return
    # Weights that are not repacked stay in the mapped file, so a large model needs no memory.
    changes = {"gpu_layers": 0, "repack": False, "fast": True, "initial_context": len(local.ids)}
    on_cpu = replace(options, settings=options.settings.model_copy(update=changes))
    async with AsyncExitStack() as stack:
        stack.push_async_callback((model := LocalModel(on_cpu)).close)
        try:
            cpu = await Subject.of(model, local.adapters)
        except LoadError as error:
            summary, cure = "the CPU cannot load this model", "check with a smaller model."
            yield Finding("accuracy", "warn", summary, cure, private=str(error))
            return
        for name, spans in local.questions().items():
            yield await checks.accuracy(local, name, await checks.Reference.of(cpu, on_cpu, spans))
