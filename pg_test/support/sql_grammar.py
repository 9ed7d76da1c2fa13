"""Random SQL expressions over the table `TABLE`: every form that PostgreSQL's grammar has, sensible or not."""

import random
import re

TABLE = """CREATE TABLE t (id int, x text, amount numeric, at timestamptz, ok boolean, doc jsonb, tags text[]);
           ALTER TABLE t REPLICA IDENTITY FULL"""

# <name> stands for a rule. The first alternative of each ends the recursion. The typed rules get through analysis
# to the code behind it; <any> has the rest of the grammar, that of later major versions included.
RULES = {
    "bool": """ok; true; NULL; <bool> AND <bool>; <bool> OR <bool>; NOT <bool>; (<bool>) IS NOT TRUE
        (<bool>) IS UNKNOWN; id <cmp> <num>; amount <cmp> <num>; x <cmp> <text>; at <cmp> <time>; <num> <cmp> <num>
        <text> <cmp> <text>; id IN (<num>, <num>); x NOT IN (<text>, <text>, NULL); (<bool>) IN (ok, <bool>)
        x = ANY (<array>); <num> <between> <num> AND <num>; (<bool>) <between> (<bool>) AND (<bool>)
        x IS DISTINCT FROM <text>; <text> LIKE <text>; <text> ~ <text>; <text> SIMILAR TO <text>
        (<num>, <text>) <cmp> (<num>, <text>); (<time>, <time>) OVERLAPS (<time>, <time>)
        CASE WHEN <bool> THEN <bool> ELSE <bool> END; <text> IS NORMALIZED; (<any>) IS NULL; <any>
        amount = ALL ('{1e131071,2}'::numeric[]); doc = '[1e100000]'""",
    "num": """1; 0; -1; 2147483647; 30000; 1.5; 1e9000; 1e131071; 1e-16383; 'NaN'::numeric; id; amount
        (<num> <math> <num>); - <num>; length(<text>); (<num>)::<numtype>; (<text>)::<numtype>; factorial(<num>)
        round(<num>, <num>); greatest(<num>, <num>); nullif(<num>, <num>); CASE <num> WHEN <num> THEN <num> END
        exp(<num>); (<bool>)::int; extract(year FROM <time>); position(<text> IN <text>)
        cardinality(array_fill(1, ARRAY[100000000]))""",
    "text": r"""'a'; ''; 'é''\'; E'\\\n'; $q$"$q$; U&'\0041'; '1e131071'; '(a*)*b'; x; (<text> || <text>)
        upper(<text>); trim(BOTH <text> FROM <text>); repeat(<text>, <num>); repeat(repeat('x', 30000), 30000)
        lpad(<text>, 200000000); replace(<text>, <text>, <text>); (<text>)::<texttype>; (<num>)::text
        coalesce(<text>, <text>); md5(<text>); (<array>)[<num>]; <text> COLLATE "C"
        substring(<text> FROM <num> FOR <num>); format('%100000000s', <text>)
        overlay(<text> PLACING <text> FROM <num>); normalize(<text>, NFKC); (1::bit(80000000))::text
        left(<text>, 1)""",
    "time": """timestamptz '2024-01-01'; at; 'infinity'::timestamptz; now(); current_date; localtimestamp(2)
        (<time> + interval '1' day); (date '2024-01-01' + <num>); (<time> AT TIME ZONE <text>)
        date_trunc(<text>, <time>)""",
    "array": """tags; ARRAY[<text>, <text>]; '{a,NULL}'::<texttype>[]; (<array>)[<num>:]; (<array> || <array>)
        ARRAY[[<text>], [<text>]]; ARRAY[]::text[]; string_to_array(<text>, <text>)""",
    "any": """id; *; t.*; t; public.t.id; a.b.c.d.e; ctid; (<any>).*; (<any>).f1; (<any>)[<any>]; (<any>)[:]
        id.*.x; $1; $1.*; $0[1]; DEFAULT; <bool>; <num>; <text>; <time>; <array>; B'01'; X'ff'; ROW(); ROW(<any>)
        (<any>, <any>); ARRAY[<any>]; <any> <cmp> <any>; <any> OPERATOR(pg_catalog.+) <any>; @ <any>
        <any> IN (<any>); <any> <between> <any> AND <any>; <any> ILIKE <any> ESCAPE <any>; <any> ISNULL
        <any> = ALL (<any>); <any> IS NOT DISTINCT FROM <any>; CAST(<any> AS <type>); (<any>)::<type>
        TREAT(<any> AS <type>); <type> 'a'; COLLATION FOR (<any>); <any> AT LOCAL; (SELECT <any>); EXISTS (TABLE t)
        ARRAY(SELECT 1); <any> IN (VALUES (1)); <any> = SOME (SELECT *); UNIQUE (SELECT); count(*); sum(<any>)
        sum(DISTINCT <any> ORDER BY <any>) FILTER (WHERE <any>); GROUPING(<any>); nope(<any>)
        mode() WITHIN GROUP (ORDER BY <any>); rank() OVER (PARTITION BY <any> ROWS <any> PRECEDING); lag(id) OVER w
        concat(VARIADIC <any>); make_interval(days => <any>); generate_series(1, <any>); least(<any>); current_user
        CASE <any> WHEN <any> THEN <any> END; coalesce(<any>, <any>); system_user; merge_action(); current_schema
        xmlelement(NAME a, xmlattributes(<any>), <any>); xmlforest(<any>); xmlconcat(<any>); xmlpi(NAME a, <any>)
        xmlparse(CONTENT <any>); xmlserialize(DOCUMENT <any> AS text); xmlroot(<any>, VERSION NO VALUE)
        <any> IS DOCUMENT; xmlexists(<text> PASSING <text>); <any> IS JSON OBJECT; json_object(<any>: <any>)
        json_array(<any>); json(<any>); json_arrayagg(<any>); json_value(<any>, '$' DEFAULT <any> ON ERROR)
        json_exists(doc, <any>); json_scalar(<any>); json_query(doc, '$' PASSING <any> AS a); json_serialize(<any>)
        <any> AS a; <any> FROM t; DISTINCT <any>""",
    "type": """int; <numtype>; <texttype>; t; record; "char"; regclass; jsonb; bytea; cstring; internal; anyelement
        void; unknown; bit(80000000); varchar(<any>); interval day to second(2); SETOF int; int ARRAY[2]
        pg_node_tree; boolean""",
    "numtype": "int; bigint; float8; numeric; numeric(1000, 999); oid",
    "texttype": "text; varchar(2); char(3); char(1024); char(10000000); name",
    "cmp": "=; <>; <; >=; !=",
    "math": "+; -; *; /; %; ^; <<",
    "between": "BETWEEN; NOT BETWEEN; BETWEEN SYMMETRIC; NOT BETWEEN SYMMETRIC",
}
ALTERNATIVES = {name: [text.strip() for text in re.split("[;\n]", rule)] for name, rule in RULES.items()}
RULE = re.compile(r"<([a-z]+)>")
TOKEN = re.compile(r"'[^']*'|\w+|\S")
STRAY_TOKENS = [*"()[],;.*'\"\\:$", "--", "/*", "::", "NOT", "NULL", "SELECT", "INTO", "\u202e", "😀"]


def expand(chance: random.Random, rule: str = "bool", depth: int = 4) -> str:
    text = chance.choice(ALTERNATIVES[rule]) if depth >= 0 else ALTERNATIVES[rule][0]
    return RULE.sub(lambda match: expand(chance, match[1], depth - 1), text)


def nest(chance: random.Random) -> str:
    """One form inside itself, many times over: what finds recursion and exponential growth."""
    rule = chance.choice(["bool", "num", "text", "any"])
    form = chance.choice([text for text in ALTERNATIVES[rule] if f"<{rule}>" in text])
    before, after = (RULE.sub(lambda match: expand(chance, match[1], 0), side) for side in form.split(f"<{rule}>", 1))
    times = min(chance.choice([5, 12, 30, 90, 2000]), 8000 // (len(before + after) + 2))
    nested = f"{before}(" * times + expand(chance, rule, 0) + f"){after}" * times
    return {"num": "amount = ", "text": "x = "}.get(rule, "") + nested


def mutate(chance: random.Random, text: str) -> str:
    """Drop, repeat, move or replace a few tokens."""
    tokens = TOKEN.findall(text)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(tokens) + 1)
        span = tokens[at : at + chance.randint(1, 3)]
        other = chance.choice(tokens or STRAY_TOKENS)
        tokens[at : at + 1] = chance.choice([[], span * 2, span * 300, [other], [chance.choice(STRAY_TOKENS)]])
    return " ".join(tokens)


def expression(chance: random.Random) -> str:
    kind = chance.random()
    if kind < 0.1:
        return nest(chance)
    text = expand(chance, "any" if kind < 0.3 else "bool", chance.randint(0, 4))
    return mutate(chance, text) if chance.random() < 0.2 else text
