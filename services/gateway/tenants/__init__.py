"""The API keys, the tenants that they stand for, and those tenants' quotas."""
