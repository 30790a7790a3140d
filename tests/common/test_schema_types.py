"""An argument's types cost little to find, and do not depend on the order of the questions."""

from fourstroke.common.schema_types import ANY_TYPE, MOST_PARTS, ArgumentTypes, follow_ref


def test_arguments_that_refer_to_each_other_have_the_same_types_in_any_order():
    properties = {
        "a": {"type": "string", "$ref": "#/properties/b"},
        "b": {"type": ["string", "null"], "$ref": "#/properties/a"},
    }
    forwards, backwards = (ArgumentTypes({"properties": properties}) for _ in range(2))
    assert [forwards.of(key) for key in "ab"] == [backwards.of(key) for key in "ba"] == [{"string"}] * 2


def test_a_schema_of_too_many_parts_is_not_read_to_its_end():
    def types(count):
        return ArgumentTypes({"properties": {"a": {"anyOf": [{"type": "string"}] * count}}})

    assert types(MOST_PARTS - 2).of("a") == {"string"}
    huge = types(100_000)
    assert (huge.of("a"), huge.parts_read) == (ANY_TYPE, MOST_PARTS + 1)


def test_a_reference_leads_into_a_list_by_a_plain_index():
    found = [follow_ref({"a": ["x", "y"]}, f"#/a/{step}") for step in ("1", "2", "01", "-1", "9" * 5000)]
    assert found == ["y", None, None, None, None]
