"""Stands in for a network plug-in that enforces NetworkPolicy, in namespaces labelled `enforced=yes`.

It knows one case: a pod that an egress policy selects, and that no rule lets out, sends nothing.
"""

import json
import ssl
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

TOKEN = Path("tokens.csv").read_text().split(",")[0]
TRUST = ssl.create_default_context(cafile="cert.pem")
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TRUST))


def items(path: str) -> list[Any]:
    request = urllib.request.Request(f"https://10.200.0.1:6443{path}", headers={"Authorization": f"Bearer {TOKEN}"})
    with OPENER.open(request) as answer:
        return list(json.load(answer)["items"])


def selects(selector: Any, labels: dict[str, str]) -> bool:
    present = all(term["key"] in labels for term in selector.get("matchExpressions", []))
    return present and selector.get("matchLabels", {}).items() <= labels.items()


def sealed_addresses() -> set[str]:
    addresses = set()
    for namespace in items("/api/v1/namespaces?labelSelector=enforced%3Dyes"):
        name = namespace["metadata"]["name"]
        policies = [it["spec"] for it in items(f"/apis/networking.k8s.io/v1/namespaces/{name}/networkpolicies")]
        for pod in items(f"/api/v1/namespaces/{name}/pods"):
            labels = pod["metadata"].get("labels", {})
            own = [it for it in policies if "Egress" in it["policyTypes"] and selects(it["podSelector"], labels)]
            if own and not any(it.get("egress") for it in own) and "podIP" in pod["status"]:
                addresses.add(pod["status"]["podIP"])
    return addresses


def main() -> None:
    dropped: set[str] = set()
    while True:
        wanted = sealed_addresses()
        for address in wanted ^ dropped:
            for chain in ("FORWARD", "INPUT"):
                change = "-A" if address in wanted else "-D"
                rule = [chain, "-s", address, "-m", "conntrack", "--ctstate", "NEW", "-j", "DROP"]
                subprocess.run(["iptables", change, *rule], check=True)
        dropped = wanted
        time.sleep(0.3)


if __name__ == "__main__":
    main()
