"""The example server as a process, on the loopback interface."""

import http.client
import json
import subprocess


class Running:
    def __init__(self, path, *options):
        self.process = subprocess.Popen(["serve", path, "--port=0", *options], stdout=subprocess.PIPE, text=True)
        self.address = self.process.stdout.readline().removeprefix("listening on ").strip()

    def metrics(self):
        """Each sample by its name and its labels' values, as Prometheus's own parser reads them."""
        from prometheus_client.parser import text_string_to_metric_families

        connection = http.client.HTTPConnection(self.address, timeout=120)
        connection.request("GET", "/metrics")
        families = list(text_string_to_metric_families(connection.getresponse().read().decode()))
        connection.close()
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    def ask(self, path, body=None, headers=()):
        connection = http.client.HTTPConnection(self.address, timeout=120)
        connection.request(
            "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body, dict(headers)
        )
        with connection.getresponse() as response:
            content = response.read()
        connection.close()
        length = int(response.headers.get("Inference-Header-Content-Length", len(content)))
        return response.status, json.loads(content[:length]), content[length:]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.communicate()
