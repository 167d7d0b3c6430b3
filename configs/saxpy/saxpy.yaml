# One kernel in three languages, on whichever backends work here.
ops: [saxpy.py:saxpy]
sizes: [1000003, 16MB]
