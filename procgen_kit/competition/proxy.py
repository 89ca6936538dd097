"""Runs in the proxy's container: Squid, behind a Unix socket. Its argument lists the networks to refuse."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit


def package_sources() -> set[tuple[str, int]]:
    """Where this image's pip and apt install from. A site's own mirror may have a private address."""
    from pip._internal.models.index import PyPI

    text = subprocess.run(
        [sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True
    ).stdout
    for path in (Path("/etc/apt/sources.list"), *Path("/etc/apt/sources.list.d").glob("*")):
        text += re.sub(r"#.*", "", path.read_text()) if path.is_file() else ""
    urls = [*re.findall(r"https?://[^\s'\"\\]+", text), PyPI.url, f"https://{PyPI.file_storage_domain}"]
    return {
        (str(url.hostname), port)
        for url in map(urlsplit, urls)
        for port in ([url.port] if url.port else [80, 443])
    }


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lines = [f"http_port 127.0.0.1:{port}", "http_access deny manager"]
    for index, (host, own_port) in enumerate(sorted(package_sources())):
        lines += [f"acl host{index} dstdomain -n {host}", f"acl port{index} port {own_port}"]
        lines += [f"http_access allow host{index} port{index}"]
    for index, network in enumerate(json.loads(sys.argv[1])):
        lines += [f"acl private{index} dst {network}", f"http_access deny private{index}"]
    lines += ["acl web port 80 443", "http_access allow web", "http_access deny all"]
    lines += [
        "cache deny all",
        "access_log none",
        "cache_log /dev/null",
        "pid_filename none",
        "pinger_enable off",
    ]
    lines += ["visible_hostname proxy", "forwarded_for delete", "max_filedescriptors 4096"]
    Path("/tmp/squid.conf").write_text("\n".join(lines) + "\n")
    squid = subprocess.Popen(["/usr/sbin/squid", "-N", "-f", "/tmp/squid.conf"])
    while squid.poll() is None:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                os.execvp("socat", ["socat", "UNIX-LISTEN:/door/socket,fork", f"TCP:127.0.0.1:{port}"])
        time.sleep(0.05)
    sys.exit("Squid has ended.")


if __name__ == "__main__":
    main()
