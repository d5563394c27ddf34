"""Deterministic fault simulation: the production policy in virtual time, with everything going wrong around it.

A seed decides the policy, the workers, the requests and the faults. When the faults stop, every request must end and
all memory must come back. A failed check starts with the name of the invariant that has been broken.
"""
