"""Calls from our HTTP routes to the router. An answer is an HTTP status, a space, and a JSON body."""

PREFIX = "nebula_"  # of a method's name


def error_body(message: str) -> object:
    return {"error": {"message": message}}
