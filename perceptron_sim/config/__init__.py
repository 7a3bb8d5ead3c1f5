"""Turn options, config files and scenarios into a validated `Configuration`.

The stages are `options.parse_options`, `config_file.apply_config_file` and
`resolution.resolve_configuration`. The package does not import NumPy unless a data file or a stored
result must be read, so that --help and option errors appear quickly.
"""
