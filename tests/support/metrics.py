"""Reads Prometheus' text format."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import PROBES


class Metrics:
    def __init__(self, *urls, client=PROBES):
        pages = [client.get(f"{url}/metrics", timeout=30).text for url in urls]
        self.samples = [
            sample
            for page in pages
            for family in text_string_to_metric_families(page)
            for sample in family.samples
        ]

    def __call__(self, name, **labels):
        """The sum over all series with these labels, of which there must be one."""
        values = [
            each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()
        ]
        assert values, f"No series {name} {labels}."
        return sum(values)
