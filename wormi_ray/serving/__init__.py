"""The HTTP server for agents. A Serve config file imports `wormi_ray.serving.application:build`."""
