"""The baseline that the tuner's search is evaluated against."""

from tensorir.auto.tuning.requests import Request
from tensorir.auto.tuning.search import _OFFSPRING, Search, _path


class RandomSearch(Search):
    """Samples all options uniformly."""

    def propose(self, count, measured):
        requests = []
        for _ in range(count * _OFFSPRING):
            request = Request({}, 0, self._rng.getrandbits(32))
            path = _path(self._predict(request, self._genomes[0] if self._genomes else ()))
            if len(requests) < count and self._is_new(path):
                self._claim(path)
                requests.append(request)
        return requests + self._requests([], count - len(requests))
