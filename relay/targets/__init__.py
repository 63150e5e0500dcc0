"""Where lanes deliver: to a broker, to other lanes of the database, or to a handler."""
