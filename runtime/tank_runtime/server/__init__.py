"""`tank serve`: OpenAI's HTTP interface to a bundle.

app.py handles HTTP and asks a backend for each reply: service.py in this process, or replicas.py on Ray.
A service gets its generations from jobs.py, runs them with driver.py, and words the result with replies.py.
"""
