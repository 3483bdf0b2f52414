"""nginx on loopback, in front of a test's own server."""

import shutil
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.servers import free_port, not_installed, self_signed
from tests.support.service import eventually, running

_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen 127.0.0.1:{port} {tls};
    location {prefix} {{
      proxy_pass http://127.0.0.1:{upstream}/;
      proxy_set_header Host $http_host;
      proxy_http_version 1.1; proxy_buffering off; proxy_request_buffering off; client_max_body_size 0;
    }}
  }}
}}
"""


def nginx_command(parent, port, upstream, prefix="/", tls=""):
    nginx = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin") or not_installed("nginx")
    folder = Path(tempfile.mkdtemp(dir=parent))
    (folder / "nginx.conf").write_text(_CONFIG.format(port=port, upstream=upstream, prefix=prefix, tls=tls))
    return [nginx, "-p", folder, "-e", "stderr", "-c", "nginx.conf"]


@contextmanager
def tls_proxy(upstream, parent):
    """As docs/deployment.md says, and below a prefix."""
    folder, port = Path(tempfile.mkdtemp(dir=parent)), free_port()
    tls = "ssl; ssl_certificate {}; ssl_certificate_key {}".format(*self_signed(folder))

    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running(nginx_command(folder, port, upstream, "/tools/kiln/", tls), folder / "nginx.log"):
        eventually(answers)
        yield f"https://127.0.0.1:{port}/tools/kiln/"
