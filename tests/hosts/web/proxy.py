"""A real nginx that ends HTTPS and strips a prefix, with none of the X-Forwarded headers."""

import socket
import subprocess
from contextlib import contextmanager

from tests.servers import HOST, find_program, free_port, wait_until

SETTINGS = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
  scgi_temp_path .;
  server {{
    listen {host}:{port} ssl;
    ssl_certificate cert.pem; ssl_certificate_key key.pem;
    location {prefix}/ {{ proxy_pass {app}/; }}
  }}
}}
"""
CERTIFICATE = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"


@contextmanager
def https_proxy(folder, app, prefix):
    port = free_port()
    make = [find_program("openssl"), *CERTIFICATE.split(), "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(make, cwd=folder, check=True, capture_output=True)
    settings = folder / "nginx.conf"
    settings.write_text(SETTINGS.format(host=HOST, port=port, prefix=prefix, app=app))
    with subprocess.Popen(
        [find_program("nginx"), "-p", folder, "-c", settings, "-e", "stderr"]
    ) as nginx:

        def is_listening():
            assert nginx.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex((HOST, port)) == 0

        try:
            wait_until(is_listening, "nginx")
            yield f"https://{HOST}:{port}{prefix}"
        finally:
            nginx.kill()
