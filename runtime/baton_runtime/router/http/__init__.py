"""The router's HTTP server: routes, middleware, the request handler and the response writer."""
