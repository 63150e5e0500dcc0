"""Order fulfilment over three services with a database each, orchestrated and choreographed."""
