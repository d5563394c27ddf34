"""Reads the interface that users see, to compare it with the released one in test/released/interface.json.

That file was taken from release 0.1.0 by these same functions. A later release may add to it, but never remove from it.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

INTERFACE = Path(__file__).parents[1] / "released" / "interface.json"
COMMAND = Path(sys.executable).with_name("sglang-nebula")
_METRICS_TIMEOUT_S = 10


def released(section):
    return json.loads(INTERFACE.read_text())[section]


def differences(old, new, path=""):
    """What `new` has lost or changed, a line for each. A dict or a list may gain members, and a list has no order."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}/{key} is gone" for key in old if key not in new]
        return gone + [line for key in old if key in new for line in differences(old[key], new[key], f"{path}/{key}")]
    if isinstance(old, list) and isinstance(new, list):
        return [f"{path} has lost {each!r}" for each in old if each not in new]
    return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]


def assert_kept(old, new):
    lines = differences(old, new)
    assert not lines, "the released interface has changed:\n" + "\n".join(lines)


def key_paths(value, path=""):
    """Every key of a JSON value, as in `workers[].id`."""
    if isinstance(value, list):
        return sorted({found for each in value for found in key_paths(each, f"{path}[]")})
    if not isinstance(value, dict):
        return []
    inner = {f"{path}.{key}".removeprefix("."): each for key, each in value.items()}
    return sorted({*inner, *(found for name, each in inner.items() for found in key_paths(each, name))})


def read_options(parser):
    """The options of an argument parser by name. Defaults are spelled out, so that a list must match exactly."""
    return {
        name: {
            "default": json.dumps(action.default, default=str),
            "choices": action.choices and list(action.choices),
            "required": action.required,
            "values": action.nargs,
        }
        for action in parser._actions
        for name in action.option_strings or [action.dest]
        if action.dest != "help"
    }


def read_server_arguments():
    """Our flags, and the same as arguments of `sgl.Engine`. This loads the plugins, so give it its own process."""
    from sglang.srt import server_args
    from sglang.srt.plugins import load_plugins

    load_plugins()
    parser = argparse.ArgumentParser()
    server_args.ServerArgs.add_cli_args(parser)
    ours = re.compile(r"--(spec-mode$|nebula-|spexis-)")
    flags = {name: option for name, option in read_options(parser).items() if ours.match(name)}
    defaults = server_args.ServerArgs(model_path="")
    fields = [name.removeprefix("--").replace("-", "_") for name in flags]
    return {"flags": flags, "engine": {name: json.dumps(getattr(defaults, name)) for name in fields}}


def read_subcommands():
    """The options of each subcommand. `--help` leaves out some defaults, so this stops the command as it parses."""

    class Parsing(Exception):
        pass

    def stop(parser, *args, **kwargs):
        raise Parsing(parser)

    main = entry_points(group="console_scripts")["sglang-nebula"].load()
    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            main()
    except Parsing as stopped:
        [subcommands] = stopped.args[0]._subparsers._group_actions
        return {name: read_options(parser) for name, parser in subcommands.choices.items()}
    raise AssertionError("the command did not parse its arguments")


def read_json_output(arguments, **values):
    """The key paths that the installed command prints with `--json`. `values` fill the names in braces."""
    command = [COMMAND, *(word.format(**values) for word in arguments.split()), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return key_paths(json.loads(result.stdout))


def read_kernels():
    """The parameters of each public function and class of `sgl_kernel_nebula`, in order."""
    import sgl_kernel_nebula

    found = {}
    for info in pkgutil.iter_modules(sgl_kernel_nebula.__path__):
        module = importlib.import_module(f"sgl_kernel_nebula.{info.name}")
        for name, member in vars(module).items():
            plain = getattr(member, "fn", member)  # Triton keeps a kernel's function there
            is_ours = callable(plain) and getattr(plain, "__module__", "").startswith("sgl_kernel_nebula.")
            if is_ours and not name.startswith("_"):
                found[f"{info.name}.{name}"] = _parameters(plain)
    return found


def _parameters(function):
    return {
        each.name: {
            "position": None if each.kind is each.KEYWORD_ONLY else index,
            **({} if each.default is each.empty else {"default": repr(each.default)}),
        }
        for index, each in enumerate(inspect.signature(function).parameters.values())
    }


def read_routes(server):
    """The query parameters and body fields of our routes, and of the health checks that we answer."""
    schema = server.get("/openapi.json").json()

    def fields(operation):
        names = [each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"]
        if body := operation.get("requestBody"):
            model = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            names += schema["components"]["schemas"][model]["properties"]
        return names

    return {
        f"{method.upper()} {re.sub('{.*?}', '{id}', path)}": fields(operation)
        for path, operations in schema["paths"].items()
        if path.startswith("/nebula/") or path in ("/health", "/health_generate", "/ready")
        for method, operation in operations.items()
    }


def read_metrics(server):
    return {
        sample.name: {"type": family.type, "labels": sorted(sample.labels)}
        for family in text_string_to_metric_families(server.get("/metrics").text)
        for sample in family.samples
        if sample.name.startswith("sglang:nebula_")
    }


def read_reply_fields(server):
    reply = server.generate([30, 31, 32], 16, ignore_eos=True)
    return [path for path in key_paths(reply) if path.startswith("meta_info.spec_")]


def assert_released_interface(server):
    """Check a live `--spec-mode nebula` server that has `--enable-metrics`. This sends it a few short requests."""
    from support.server import request, wait_for

    assert_kept(released("routes"), read_routes(server))
    assert_kept(released("status"), key_paths(server.status()))
    assert_kept(released("status"), key_paths(server.get("/server_info").json()["internal_states"][0]["nebula"]))
    assert_kept(released("reply_fields"), read_reply_fields(server))

    for path, values in released("request_fields").items():
        name = path.removeprefix("sampling_params.custom_params.")
        for value in values:
            server.generate([30, 31, 32], 2, custom_params={name: value})
        # A field that the server did not know would be ignored, not refused.
        refusal = server.post("/generate", request([30, 31, 32], 2, custom_params={name: "neither"}))
        assert refusal.status_code == 400, refusal.text
        assert name in refusal.text

    # The metrics are published about once a second.
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not differences(released("metrics"), read_metrics(server)), _METRICS_TIMEOUT_S)
    assert_kept(released("metrics"), read_metrics(server))


if __name__ == "__main__":
    print(json.dumps(read_server_arguments()))
