"""Seeded JSON schemas, each with a way to draw values that are meant to fit it."""

KEYS = ["word", "folder", "a", "ab", "A", "-n", "two words", "é", "dc:title", "x=y", "a>b", "type", "}", ""]
PIECES = [
    "", "a", " ", "\n", "\t", "1", "-2.50", "true", "None", "null", '"', "\\", "\\n", "{", "}", "[1]",
    '{"k": 1}', ")", ",", ":", "é", "🦙", "\x00", "\x7f", "<", "</parameter>",
    "<tool_call>", "</tool_call>", "</think>", "[ARGS]",
]  # fmt: skip
#: No grammar can enforce these. Each rules out nothing that `Schemas` draws.
UNENFORCEABLE = [
    {"not": {"const": "never"}},
    {"if": {"const": "never"}, "then": False},
    {"format": "of-its-own"},
    {"pattern": "^(?!never)"},
    {"propertyNames": {"maxLength": 99}},
    {"dependentRequired": {"never": ["a"]}},
    {"oneOf": [{}, {"const": "never"}]},
]


class Schemas:
    """A method returns a schema and a function that draws a value. `strict` schemas can be enforced."""

    def __init__(self, rng, strict):
        self.rng, self.strict, self.definitions = rng, strict, {}

    def parameters(self):
        self.definitions = {}
        schema, draw = self.object(2)
        return schema | {"$defs": self.definitions}, draw

    def any(self, depth):
        kinds = [self.string, self.string, self.number, self.constant, self.nullable_string]
        if depth:
            kinds += [
                self.object,
                self.object,
                self.array,
                self.tuple,
                self.union,
                self.tagged,
                self.referred,
            ]
            kinds += [self.merged, self.chain, self.mapping]
        schema, draw = self.rng.choice(kinds)(depth)
        if not self.strict and self.rng.random() < 0.2:
            schema = self.rng.choice(UNENFORCEABLE) | schema
        return schema, draw

    def text(self):
        return "".join(self.rng.choices(PIECES, k=self.rng.choice([1, 1, 2, 5])))

    def string(self, depth):
        return self.rng.choice(
            [
                ({"type": "string"}, self.text),
                ({"type": "string", "maxLength": 524_288}, lambda: self.text().replace("\x7f", "")),
                (
                    {"type": "string", "minLength": 2, "maxLength": 4096},
                    lambda: self.rng.choice(["12", "é\n"]),
                ),
                ({"type": "string", "pattern": "^[^@]*$", "maxLength": 4096}, lambda: "a\n</b"),
                ({"type": "string", "pattern": r"^\d+$|-x"}, lambda: self.rng.choice(["007", "12", "a-xb"])),
            ]
        )

    def nullable_string(self, depth):
        options = [{"type": "string", "minLength": 5}, {"type": "null"}, {"type": "integer"}]
        return {"anyOf": options}, lambda: self.rng.choice(["longer", None, 7])

    def number(self, depth):
        rng = self.rng
        return rng.choice(
            [
                ({"type": "integer"}, lambda: rng.choice([0, -7, 10**20])),
                ({"type": "number"}, lambda: rng.choice([3, -0.5, 1e-7, 2.5e30])),
                (
                    {"type": "integer", "minimum": 10, "maximum": 600, "multipleOf": 5},
                    lambda: 5 * rng.randint(2, 120),
                ),
                (
                    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
                    lambda: rng.choice([0.25, 1, 1e-5]),
                ),
                ({"type": ["boolean", "null"]}, lambda: rng.choice([True, False, None])),
            ]
        )

    def constant(self, depth):
        values = self.rng.sample(
            ["1", "true", "c", "cm", "", 12, 2.5, False, None, [1, "a"], {"a": 1, "b": []}], 3
        )
        return {"enum": values}, lambda: self.rng.choice(values)

    def object(self, depth, keys=KEYS):
        rng = self.rng
        members = {key: self.any(max(depth - 1, 0)) for key in rng.sample(keys, rng.randint(0, 4))}
        required = [key for key in members if rng.random() < 0.4]
        schema = {
            "type": "object",
            "properties": {k: each for k, (each, _) in members.items()},
            "required": required,
        }
        draws = {key: draw for key, (_, draw) in members.items()}
        kind = rng.randrange(5) if keys is KEYS else 0
        if kind == 1:
            schema["additionalProperties"] = False
        elif kind == 2:
            schema["additionalProperties"], draws["more"] = self.any(0)
        elif kind == 3:
            other, draws["x-1"] = self.any(0)
            schema |= {"patternProperties": {"^x-": other}, "additionalProperties": False}
        elif kind == 4 and members:
            required.append(next(iter(members)))
            schema |= {"minProperties": 1, "maxProperties": len(members), "additionalProperties": False}
        elif not self.strict:
            draws["unlisted"] = lambda: [self.text()]

        def draw():
            chosen = [key for key in draws if key in required or rng.random() < 0.7]
            return {key: draws[key]() for key in rng.sample(chosen, len(chosen))}

        schema["required"] = required[:-1] if "minProperties" in schema else required
        return schema, draw

    def mapping(self, depth):
        each, draw = self.any(0)
        schema = {"type": "object", "additionalProperties": each, "maxProperties": 2}
        return schema, lambda: {key: draw() for key in self.rng.sample(KEYS[:8], self.rng.randint(0, 2))}

    def array(self, depth):
        (item, draw), least = self.any(depth - 1), self.rng.randint(0, 2)
        most = least + self.rng.randint(0, 2)
        schema = {"type": "array", "items": item, "minItems": least} | self.rng.choice(
            [{}, {"maxItems": most}]
        )
        return schema, lambda: [draw() for _ in range(self.rng.randint(least, most))]

    def tuple(self, depth):
        items = [self.any(0) for _ in range(2)]
        schema = {"type": "array", "prefixItems": [each for each, _ in items], "items": False, "minItems": 1}
        return schema, lambda: [draw() for _, draw in items[: self.rng.randint(1, 2)]]

    def union(self, depth):
        options = [self.rng.choice([self.object, self.array, self.number])(1) for _ in range(2)]
        options += self.rng.choice([[], [({"type": "string"}, self.text)]])
        return {"anyOf": [each for each, _ in options]}, lambda: self.rng.choice(options)[1]()

    def tagged(self, depth):
        options = {tag: self.any(0) for tag in ("x", "y")}
        schemas = [{"properties": {"tag": {"const": tag}, "of": each}} for tag, (each, _) in options.items()]

        def draw():
            tag = self.rng.choice("xy")
            return {"of": options[tag][1](), "tag": tag}

        return {"type": "object", "required": ["tag", "of"], "oneOf": schemas}, draw

    def referred(self, depth):
        schema, draw = self.any(depth - 1)
        name = f"d{len(self.definitions)}"
        self.definitions[name] = schema
        return {"$ref": f"#/$defs/{name}", "description": "Any."}, draw

    def merged(self, depth):
        (one, first), (other, second) = self.object(0, KEYS[:4]), self.object(0, KEYS[4:])
        return {"allOf": [one, other]}, lambda: second() | first()

    def chain(self, depth):
        reference = {"$ref": "#/$defs/chain"}
        self.definitions["chain"] = {
            "type": "object",
            "properties": {"n": {"type": "integer"}, "next": reference},
        }
        return dict(reference), lambda: {"next": {"next": {}, "n": 2}, "n": 1}
