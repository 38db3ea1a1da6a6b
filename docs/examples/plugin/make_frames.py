"""Prints made-up frames of an engine's bus as CSV: python make_frames.py SEED > frames.csv"""

import random
import sys

draw = random.Random(sys.argv[1])
print("frame,state")
for _ in range(600):
    state = draw.choice(["normal", "hot", "misfire"])
    temperature = draw.randrange(128, 256) if state == "hot" else draw.randrange(128)
    flags = draw.randrange(16) | (0x10 if state == "misfire" else 0)
    frame = bytes([draw.randrange(256), temperature, flags]) + draw.randbytes(draw.randrange(4))
    print(f"{frame.hex(' ')},{state}")
