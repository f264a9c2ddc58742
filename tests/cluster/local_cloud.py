"""A cloud in this process, behind a transport that records what crosses and can break as a network does."""

from fleetwing.backends.split.cloud import CloudWorker


class LocalTransport:
    def __init__(self):
        self.cloud = CloudWorker(threads=1)
        self.sent, self.before_message = [], lambda: None
        self.most_in_flight = self.restarts = self._in_flight = 0
        self.failure = None  # raised in place of every answer
        self.is_closed = False

    def send(self, message):
        self.sent.append(message)
        self.before_message()
        self._in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self._in_flight)
        return self.failure or self.cloud.answer(message)

    def receive(self, pending, timeout):
        self._in_flight -= 1
        if isinstance(pending, Exception):
            raise pending
        return pending

    def is_up(self):
        return not isinstance(self.failure, ConnectionError)

    def restart(self):
        self.cloud, self.failure = CloudWorker(threads=1), None
        self.restarts += 1

    def close(self):
        self.is_closed = True
