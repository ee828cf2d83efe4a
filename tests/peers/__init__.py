"""Tests that run another heavy program. `scripts/test --peers` installs those and runs these.

To add a peer, list its pinned requirements in NAME.txt, mark the tests `peers`, and start its
programs with `support.peers.run`. The questions here are model-written and model-labelled.
"""
