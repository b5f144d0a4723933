"""What planning learns by running a network, and its warnings. Start reading at `flow.py`."""
