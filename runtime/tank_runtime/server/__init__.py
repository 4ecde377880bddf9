"""`tank serve`: OpenAI's and Anthropic's HTTP interfaces to a bundle.

app.py handles HTTP and asks a backend for each reply: service.py in this process, or replicas.py on Ray.
A service gets its generations from jobs.py and runs them with driver.py. Each file in routes/ reads the
requests of one protocol, and words its replies.
"""
