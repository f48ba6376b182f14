"""Trains a small language model on batches of which one is several times the others.

Usage: spill_training.py ROOM_MIB
ROOM_MIB is the memory to leave on the card, or 0 for all of it.
"""

import json
import os
import sys
import time

import torch
from ballast import leave_free
from torch import nn
from turns import wait_for_turn

STEPS, LONG_STEP, LENGTH, WIDTH, WORDS = 24, 12, 256, 768, 8192
RESERVE = 512 << 20

torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(6)]
model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
wait_for_turn()
time.sleep(0.5)  # the last run's memory goes a moment after its lock
model.cuda()
room = int(sys.argv[1]) << 20
ballast = leave_free(room + RESERVE) if room else 0

losses = []
for step in range(STEPS):
    words = torch.randint(WORDS, (64 if step == LONG_STEP else 16, LENGTH)).cuda()
    loss = nn.functional.cross_entropy(model(words).flatten(0, 1), words.flatten())  # site: forward
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item().hex())
print("FIGURES", json.dumps({"pid": os.getpid(), "result": losses, "ballast": ballast}))
