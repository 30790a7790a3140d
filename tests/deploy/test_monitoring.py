"""The alert rules and the dashboard's file. test_stack.py runs both against real deployments."""

import itertools
import re

import yaml

from tests.deploy.prometheus import DASHBOARD, FOLDER, RULES, SCRAPED, TARGETS
from tests.deploy.tools import ROOT, debian_program, run


def test_every_alert_fires_when_it_should():
    promtool = debian_program("promtool", "prometheus promtool", "prometheus")
    run(promtool, "check", "config", FOLDER / "prometheus.yml")
    run(promtool, "test", "rules", FOLDER / "alerts.test.yml")
    tests = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    cases = [case for test in tests for case in test.get("alert_rule_test", ())]
    fired = {case["alertname"] for case in cases if "exp_alerts" in case}
    assert {rule["alert"] for rule in RULES if "alert" in rule} == fired


def test_every_rate_outlasts_a_missed_scrape_at_the_default_interval():
    for rule in RULES:
        for length, unit in re.findall(r"\[(\d+)([a-z])[]:]", rule["expr"]):
            assert int(length) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[unit] >= 180, rule
    for title, target in TARGETS:
        # Grafana makes $__rate_interval at least four times a query's own interval, or else only 1m.
        if re.search(r"(rate|increase)\(", target["expr"]):
            assert "[$__rate_interval]" in target["expr"] and target["interval"] == "1m", title


def test_panels_do_not_overlap():
    cells = [
        cell
        for place in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for cell in itertools.product(*(range(place[a], place[a] + place[b]) for a, b in ("xw", "yh")))
    ]
    assert len(cells) == len(set(cells)) and max(x for x, _ in cells) == 23


def test_the_manual_names_every_alert_and_each_of_our_metrics_that_is_watched():
    manual = (ROOT / "docs/metrics.md").read_text()
    assert set(re.findall(r"^\| `(Fourstroke\w+)`", manual, re.MULTILINE)) == {
        rule["alert"] for rule in RULES if "alert" in rule
    }
    for watcher in (*RULES, *(target for _, target in TARGETS)):
        for name, _ in SCRAPED.findall(watcher["expr"]):
            assert f"`{re.sub('_(bucket|sum|count)$', '', name)}`" in manual
