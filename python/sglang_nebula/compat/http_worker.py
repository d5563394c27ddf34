"""SGLang's HTTP app with our hooks and routes. With `--tokenizer-worker-num`, each HTTP process imports this."""

import os
import tempfile

from sglang.srt.entrypoints import http_server
from sglang.srt.managers.multi_tokenizer_mixin import get_main_process_id, read_from_shared_memory
from sglang.srt.plugins import load_plugins

from sglang_nebula.cluster.processes import die_with
from sglang_nebula.compat import api
from sglang_nebula.compat.front_end import routes_endpoint
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.compat.routes import add_routes
from sglang_nebula.protocol.stage import TARGET

die_with(get_main_process_id())
load_plugins()
install_hooks(api.HOOKS)
_port_args, *_ = read_from_shared_memory(f"multi_tokenizer_args_{get_main_process_id()}")
# SGLang makes this process's socket as a temporary file. It belongs in the server's private directory.
tempfile.tempdir = os.path.dirname(_port_args.rpc_ipc_name.removeprefix("ipc://"))
add_routes(http_server, routes_endpoint(_port_args), TARGET)
app = http_server.app
