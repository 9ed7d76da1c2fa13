# A Synapse's log, where nobody reads more of it than the errors.
version: 1
handlers: {stderr: {class: logging.StreamHandler}}
root: {level: WARNING, handlers: [stderr]}
disable_existing_loggers: false
