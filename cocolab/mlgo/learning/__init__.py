"""The three ways to improve on a policy that imitates LLVM. Start reading at `learners.py`."""
