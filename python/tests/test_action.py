"""The Action's first step, against a release on loopback."""

import functools
import subprocess
import threading
import tomllib
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

from conftest import CHECKOUT


def test_it_installs_a_releases_archive_only_if_that_matches_its_checksum(node):
    version = tomllib.loads((CHECKOUT / "Cargo.toml").read_text())["package"]["version"]
    name = f"agentnode-{version}-$(uname -m)-unknown-linux-gnu"
    node.host(f"""
        mkdir -p {name}/bin; echo 'echo released' >{name}/bin/agentnode; chmod +x {name}/bin/agentnode
        tar -czf {name}.tar.gz {name}; sha256sum {name}.tar.gz >SHA256SUMS""")
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=node.project)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        variables = {"PATH": "/usr/bin:/bin", "RUNNER_TEMP": str(node.root), "GITHUB_PATH": str(node.root / "path")}
        variables["RELEASE_URL"] = f"http://127.0.0.1:{site.server_port}"
        subprocess.run([CHECKOUT / "ci/install.sh"], env=variables, check=True)
        [added] = (node.root / "path").read_text().split()
        assert node.host(str(Path(added) / "agentnode")) == "released\n"

        node.host(f"echo tampered >>{name}.tar.gz")
        assert subprocess.run([CHECKOUT / "ci/install.sh"], env=variables, check=False).returncode == 1
        assert (node.root / "path").read_text().split() == [added]
        site.shutdown()
