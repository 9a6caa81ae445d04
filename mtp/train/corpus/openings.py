"""Model-written seeds for the corpus: how a user's turn starts. The base writes the rest.

In a task, `{topic}`, `{name}`, `{number}` and `{language}` are drawn from the lists here, and
`{word}` and `{entity}` from the tokenizer's vocabulary. `{line}` lets the base finish the sentence,
`{problem}` lets it write up to a question mark, `{passage}` lets it write a long text, `{code}` a
few lines of a program, and `{foreign}` a sentence in another language. `{tool}` is a function's
schema.
"""


def _words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(","))


TOPICS = _words(
    """astronomy, black holes, the moon, volcanoes, earthquakes, the oceans, rivers, the weather,
    climate change, solar power, electricity, magnetism, quantum physics, chemistry, genetics,
    evolution, cells, the immune system, vaccines, the brain, sleep, nutrition, exercise, cancer,
    mental health, hospitals, dogs, birds, insects, forests, farming, gardening, cooking, coffee,
    ancient Rome, ancient Egypt, the Middle Ages, the Renaissance, the Civil War, World War II,
    the Cold War, the British Empire, the royal family, China, India, Japan, Africa, Australia,
    Canada, Mexico, France, Germany, Russia, the Middle East, New York, London, California,
    elections, the constitution, the Supreme Court, the police, a murder trial, immigration, taxes,
    inflation, banks, the stock market, small businesses, marketing, job interviews, teamwork,
    schools, universities, parenting, friendship, marriage, religion, the Bible, philosophy, ethics,
    psychology, languages, poetry, novels, Shakespeare, painting, architecture, fashion, jazz,
    rock bands, pop songs, television series, films, actors, video games, comics, football,
    the Premier League, basketball, baseball, tennis, golf, cricket, the Olympics, boxing, chess,
    travel, airlines, cars, trains, ships, bridges, space flight, robots, machine learning,
    the internet, social media, smartphones, privacy, databases, networks, statistics, geometry,
    probability, algebra, a storm, a fire, a rescue, a charity, a festival, a museum, the army"""
)
NAMES = _words(
    """Anna, Ben, Carlos, Dana, Emma, Frank, Grace, Henry, Irene, Jack, Karen, Leo, Maria, Nina,
    Omar, Paul, Rachel, Sam, Tom, Vera, Wendy, John, Mary, James, Lisa, Mark, Sarah, David"""
)
LANGUAGES = _words("French, French, German, German, German, Spanish, Italian, Portuguese, Dutch")
FOREIGN_STARTS = {
    "French": _words("Le gouvernement, Il y a, Nous avons, La ville de, Selon les, Je ne"),
    "German": _words(
        """Die Stadt, Der neue, Es gibt, Wir haben, Nach dem, Im Jahr, Das ist, Auch die, Am Montag,
        Die Polizei, Ich habe, Sie sagte, Bei der, Für die, Aber wenn, Er wurde, Mit einem"""
    ),
    "Spanish": _words("El gobierno, La ciudad, Hay muchos, Los niños, En el año, No es"),
    "Italian": _words("Il governo, La città, Ci sono, Abbiamo, Non è"),
    "Portuguese": _words("O governo, A cidade, Não é, Os alunos"),
    "Dutch": _words("De regering, Het is, Er zijn, Wij hebben"),
}
TOOL_VERBS = _words("get, find, search, create, update, send, calculate, list")
# Real prompts hold names that a model could not have guessed, and that an answer has to copy.
PARAGRAPH_STARTS = (
    "A new report on {topic}",
    "The history of {word}",
    "In 19{number}, {entity}",
    "In 20{number}, the {entity}",
    "Officials in {entity} said on Monday that",
    "Police have arrested {name} {entity}, {number},",
    "{name} {entity}",
    "{name} {entity}, who",
    "{entity} is a",
    "{entity} was",
    "A {number}-year-old",
    "The former {entity}",
    "News on {topic}: The {entity}",
    "Researchers at {entity} who study {word}",
    "The film stars {name} {entity} as",
    "The song was written by {entity} and",
    "The team beat {entity}",
    "The company, {entity},",
    "Last week, {entity}",
    "The {word} of {entity}",
    "According to {entity}, the {word}",
    "'We were {word},' said {name} {entity}. '",
)

_QUESTIONS = (
    "What{line}",
    "Who{line}",
    "When{line}",
    "Where{line}",
    "Why{line}",
    "How{line}",
    "Which{line}",
    "who was the{line}",
    "when did the{line}",
    "where is the{line}",
    "what is the name of{line}",
    "who is {entity} in{line}",
    "when was the {entity}{line}",
    "where does the {word}{line}",
    "what is the meaning of {word}{line}",
    "Who played {entity} in{line}",
    "Who wrote{line}",
    "Who won the{line}",
    "A quiz question on {topic}: Who{line}",
    "A quiz question on {topic}: When{line}",
    "I have a question about {topic}. What{line}",
    "I am reading about {word}. How{line}",
    "Tell me about {entity}.",
)
_REQUESTS = (
    "Explain {word}{line}",
    "Describe{line}",
    "Compare {topic} and{line}",
    "Give me advice on {topic}. I{line}",
    "List some facts about {word}.",
    "Write a short story about {name} and {word}.",
    "Write a blog post about {topic}, and{line}",
    "Write a poem about{line}",
    "Write an email to {name} {entity}{line}",
    "Imagine that you are{line} How{line}",
    "Act as an expert on {topic}. Can you{line}",
    "Correct the grammar: She{line}",
    "Rewrite this more formally: I{line}",
)
_PROGRAMS = (
    "Write a Python function that{line}",
    "Write a Python class for a {word}{line}",
    "Write a program to{line}",
    "Implement{line}",
    "How do I use SQL to{line}",
    "In JavaScript, how{line}",
    "Write a C++ function that{line}",
    "Write a shell script that{line}",
    "Explain this code.\n```python\ndef get_{word}({code}\n```",
    "Find the bug, and fix it.\n```python\ndef {word}({code}\n```",
    "Add comments.\n```javascript\nfunction {word}({code}\n```",
    "Describe {name} {entity}, {number}, who works on {topic}, as a JSON object.",
    "Give a JSON array of three records about {topic}.",
    "Put this in JSON: {entity} was{line}",
    "You can call this tool:\n{tool}\nReply with the call alone, as JSON. Can you{line}",
    "Tools:\n{tool}\n{tool}\nAnswer as <tool_call>[...]</tool_call>. I need{line}",
)
_IN_OTHER_LANGUAGES = tuple(
    f"{start}{{sentence}}"
    for start in _words(
        """Comment, Pourquoi les, Qu'est-ce que, Peux-tu, Parle-moi de, Rédige un, Je voudrais,
        Was ist, Warum, Wie kann man, Kannst du, Beschreibe die, Ich möchte, Nenne drei,
        ¿Qué es, ¿Cuáles son, ¿Puedes, Explica, Háblame de, Necesito, Dame una,
        Come si, Che cos'è, Scrivi una, O que é, Como posso, Escreva um, Wat is, Hoe kan ik,
        Что такое, Почему, Как можно, Объясни, Опиши, Какие, Помоги мне,
        什么是, 为什么, 如何, 请介绍, 请写一个, 我想知道, 你能, なぜ, 日本の"""
    )
)
_PROBLEMS = (
    "Solve for x:{line}",
    "Find the{line}",
    "If{problem}",
    "{name} has {number}{problem}",
    "{entity} buys {number}{problem}",
    "{name} earns ${number}{problem}",
    "{name} and {entity} are{problem}",
    "{name} spends {number} minutes{problem}",
    "{entity} has twice as many{problem}",
    "A shop sells{problem}",
    "There are {number}{problem}",
    "Every day, {name}{problem}",
    "A train{problem}",
)
_TRANSLATIONS = (
    "Translate this from {language} into English: {foreign}",
    "Translate from {language}: {foreign} {foreign}",
    "Put this {language} sentence into English.\n{foreign}",
    "What does this mean in English? {foreign}",
    "Translate into {language}: The{line}",
)
# A kind is drawn first, so that a kind's share doesn't depend on the length of its list.
SHORT_TASKS = (
    *(_QUESTIONS, _REQUESTS, _PROBLEMS, _TRANSLATIONS) * 2,
    *(_QUESTIONS, _REQUESTS, _PROGRAMS, _IN_OTHER_LANGUAGES),
)
QUOTING_TASKS = (
    "Summarize this text.\n\n{passage}",
    "Give a short summary: {passage}",
    "Summarize the article: {passage}",
    "{passage}\n\nSummarize the above.",
    "{passage}\n\nWhat are the main points?",
    "{passage}\n\nQuestion: What{line}",
    "{passage}\nWho{line}",
    "{passage}\nwhen{line}",
    "Answer from the text.\n\n{passage}\n\nWhere{line}",
    "Rewrite this in plain words:\n{passage}",
    "List the names, dates and numbers in this text as JSON.\n\n{passage}",
)
# Further turns on one passage teach copying without the cost of writing another.
FOLLOW_UPS = (
    "Summarize the text.",
    "Who is named in the text, and what did they do?",
    "Repeat the first paragraph.",
    "Rewrite the text as a news report.",
    "According to the text, what{line}",
    "According to the text, who{line}",
    "In the passage, when{line}",
)
