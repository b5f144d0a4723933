"""The papers' results on speed and energy. Speed is a ratio of times from the same rounds."""

from cocolab.papers.speed.applications import APPLICATIONS
from cocolab.papers.speed.energy import ENERGY
from cocolab.papers.speed.latency import LATENCY
from cocolab.papers.speed.loop_orders import LOOP_ORDERS
from cocolab.papers.speed.optimisations import OPTIMISATIONS
from cocolab.papers.speed.recurrent import RECURRENT

RESULTS = (LATENCY, OPTIMISATIONS, LOOP_ORDERS, RECURRENT, ENERGY, APPLICATIONS)
