"""The links carry requests from gateways, steps to workers and tokens to detoks."""
