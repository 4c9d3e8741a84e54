"""An actor and an object store in the test's own process. What would cross a border is pickled, and measured."""

import pickle
import weakref

from rollwright.cluster.actors import _awaited
from rollwright.core.errors import RoutesLost

STORED = weakref.WeakValueDictionary()


class Key:
    """Like a reference of Ray's: it travels without its array, which lives for as long as it does."""

    def __init__(self, array):
        self.array, STORED[id(self)] = array, self

    def __reduce__(self):
        return _find, (id(self),)


def _find(number):
    return STORED[number]


class Store:
    def put(self, routes):
        return Key(routes)

    def get(self, keys):
        if any(key.array is None for key in keys):
            raise RoutesLost("The routes are gone.")
        return [key.array for key in keys]


class Sealed(Store):
    def get(self, keys):
        raise AssertionError("a handle was resolved")


class Actor:
    def __init__(self, name, *settings, **options):
        self.name, self.crossed = name, b""

    async def build(self, factory, *args, timeout=None):
        self.held = await _awaited(factory(*self._across(args)))

    async def call(self, method, *args):
        return self._across(await _awaited(getattr(self.held, method)(*self._across(args))))

    async def call_and_leave(self, split, method, *args):
        wanted, left = split(await getattr(self.held, method)(*self._across(args)))
        return self._across(wanted), Key(left)

    async def ping(self):
        pass

    def kill(self):
        self.held = None

    def _across(self, value):
        self.crossed += (data := pickle.dumps(value))
        return pickle.loads(data)
