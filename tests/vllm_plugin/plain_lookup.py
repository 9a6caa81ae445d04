"""The rule by which lookup overrides the head, in plain Python."""


def chosen(guess, chance, text, drafts):
    so_far = text + drafts
    for length in range(8, 0, -1):
        for place in range(len(text) - 1, length - 1, -1):
            if text[place - length : place] == so_far[-length:]:
                return text[place] if 0.15 * length > chance else guess
    return guess
