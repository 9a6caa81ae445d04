"""Training a head. `recipe.py` has the hyperparameters, and the reason for each.

Corpus: the base gets a few opening words, writes the rest of a user's turn, and answers it. The
openings cover questions, writing, code, JSON, tool calls, arithmetic, translation, ten other
languages and quoting. A base without a chat template continues passages. Short texts come first,
and longer ones teach long prompts. With a time limit, writing gets up to 45% of it, since in a
short run more text and more steps gain about the same.

Start: the projection is a ridge regression onto the base's next state, and the block is near the
identity, but for some attention heads that copy.

Loss: three draft steps, which attend as they will when drafting. The head learns the base's
probabilities over the frequent tokens, and its next state. A third term keeps the copying heads
copying. Half the texts skip positions once, to teach long distances. A loss on acceptance itself,
five draft steps and a wider MLP don't clearly pay in a short run.

Optimiser: Muon for matrices, which learns much more than AdamW in a short run, and AdamW for gains.

Prompts that run out are answered up to seven more times, at temperature 0.7. A run keeps the latest
head whose held-out acceptance is within 2% of the best. Adapting a head takes a fifth of the usual
rate, and its gain is called clear if it is at least 2% and twice its standard error, on four texts
or more.
"""
