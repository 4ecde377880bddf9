"""`tank serve`: OpenAI's and Anthropic's HTTP interfaces to a bundle.

http/ handles connections and asks a backend for each reply: service.py in this process, or cluster/ on Ray.
A service gets its generations from jobs.py, which sends costly requests to workers/, and runs them with
driver.py. Each protocol in routes/ reads its requests with the help of requests/, and writes its replies
with that of replies/.
"""
