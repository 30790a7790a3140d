"""HTTP in, rendered requests out: the wire formats, chat rendering and admission."""
