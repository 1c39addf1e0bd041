//! The default codec, on inputs that a plain MessagePack library gets wrong.

use std::assert_matches;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::IpAddr;

use onceward::{
    Codec, Envelope, Error, Filter, Inbox, MessageId, MessagePack, MessageType, Result, Table,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{STORE, open_engine};

trait Value: Serialize + DeserializeOwned + PartialEq + Debug {}
impl<T: Serialize + DeserializeOwned + PartialEq + Debug> Value for T {}

fn encode_value<T: Value>(value: &T) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    MessagePack::encode(value, &mut bytes).map(|()| bytes).map_err(|error| error.to_string())
}

fn decode_value<T: Value>(bytes: &[u8]) -> Result<T, String> {
    MessagePack::decode(bytes).map_err(|error| error.to_string())
}

/// Both a put and a send of `value` fail with an error that names its type, and stage nothing.
#[track_caller]
fn assert_write_fails<T: Value>(value: T) {
    let (_sim, engine) = open_engine().unwrap();
    let put = engine.transact(|tx| Ok(tx.put(Table::<str, T>::new("values"), "key", &value)));
    let send = MessageType::<T>::new("values").envelope(MessageId::new("id").unwrap(), &value);
    for error in [put.unwrap().unwrap_err(), send.unwrap_err()] {
        assert_matches!(&error, Error::Encode { name, .. } if name == "values");
        assert!(error.to_string().contains(std::any::type_name::<T>()), "{error}");
    }
    assert_eq!(engine.snapshot().unwrap().tables().unwrap(), [""; 0]);
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Expression {
    Leaf,
    Not(Box<Expression>),
}

fn encode_nested_expression(depth: usize) -> Vec<u8> {
    [&b"\x81\xa3Not".repeat(depth)[..], b"\xa4Leaf"].concat()
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Tagged<T> {
    Only { value: T },
}

#[test]
fn undecodable_payloads_become_dead_letters() -> Result<()> {
    const AMOUNT: MessageType<u64> = MessageType::new("amount");
    const EXPRESSION: MessageType<Expression> = MessageType::new("expression");
    let inbox = Inbox::new("inbox")
        .on(AMOUNT, |amount, _| panic!("the handler ran with {amount}"))
        .on(EXPRESSION, |_, _| panic!("the handler ran"));
    let sim = onceward::testing::Sim::new(1);
    let engine = sim.builder(STORE).inbox(inbox).open()?;
    let cases = [
        ("amount", b"2500".to_vec(), "look like JSON"),
        ("amount", br#"{"amount":7}"#.to_vec(), "look like JSON"),
        ("expression", encode_nested_expression(100_000), "depth limit"),
    ];
    for (index, (subject, payload, _)) in cases.iter().enumerate() {
        let envelope = Envelope::new(MessageId::new(index.to_string())?, payload.clone());
        engine.deliver("inbox", envelope.with_subject(*subject).sent_at(engine.now()))?;
    }
    sim.run_until_idle();
    let dead_letters: Vec<_> =
        engine.snapshot()?.dead_letters(Filter::all()).collect::<Result<_>>()?;
    assert_eq!(dead_letters.len(), cases.len());
    for dead_letter in dead_letters {
        let (.., expected) = cases[dead_letter.message.id().as_str().parse::<usize>().unwrap()];
        assert!(dead_letter.reason.to_string().contains(expected), "{}", dead_letter.reason);
    }
    Ok(())
}

#[test]
fn decoding_consumes_the_whole_input() {
    for trailing_byte in 0..=u8::MAX {
        let error = decode_value::<Vec<u8>>(&[0x91, 7, trailing_byte]).unwrap_err();
        assert!(error.contains("trailing bytes") && !error.contains("JSON"), "{error}");
    }
    assert_eq!(decode_value(b"\xc4\x02ab"), Ok(*b"ab"));
    assert!(decode_value::<[u8; 2]>(b"\xc4\x03abc").unwrap_err().contains("1 more elements"));
    for json in ["[1]", "\"a\"", " -1.5e3\n", "null", "\u{feff}{}"] {
        assert!(decode_value::<String>(json.as_bytes()).unwrap_err().contains("JSON"), "{json}");
    }
}

#[test]
fn a_negative_integer_is_not_a_u128() {
    assert_eq!(decode_value(b"\x07"), Ok(7_u128));
    assert_eq!(decode_value(b"\xd0\x07"), Ok(7_u128));
    assert!(decode_value::<u128>(b"\xff").unwrap_err().contains("-1"));
}

#[test]
fn the_depth_limit_covers_every_construct() {
    let nest = |depth| (0..depth).fold(Expression::Leaf, |inner, _| Expression::Not(inner.into()));
    assert_eq!(encode_value(&nest(128)), Ok(encode_nested_expression(128)));
    assert_eq!(decode_value(&encode_nested_expression(128)), Ok(nest(128)));
    assert!(decode_value::<Expression>(&encode_nested_expression(129)).is_err());
    assert_write_fails(nest(129));
    let too_deep_to_drop = std::mem::ManuallyDrop::new(nest(100_000));
    assert!(encode_value(&*too_deep_to_drop).unwrap_err().contains("depth limit"));

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Node {
        Tuple(Box<Node>, ()),
        Struct { inner: Box<Node> },
        List(Vec<Node>),
        Map(BTreeMap<u8, Node>),
    }
    for level in [
        &b"\x81\xa5Tuple\x92"[..],
        b"\x81\xa6Struct\x81\xa5inner",
        b"\x81\xa4List\x91",
        b"\x81\xa3Map\x81\x00",
    ] {
        let bytes = level.repeat(100_000);
        assert!(decode_value::<Node>(&bytes).unwrap_err().contains("depth limit"));
        assert!(decode_value::<Tagged<u8>>(&bytes).unwrap_err().contains("depth limit"));
    }

    /// Recurses without consuming input.
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Chain(Option<Box<Chain>>);
    assert!(decode_value::<Chain>(b"\x01").unwrap_err().contains("depth limit"));
    let chain = (0..100_000).fold(Chain(None), |inner, _| Chain(Some(inner.into())));
    assert!(
        encode_value(&*std::mem::ManuallyDrop::new(chain)).unwrap_err().contains("depth limit")
    );
}

#[test]
fn a_linked_list_of_128_structs_is_within_the_depth_limit() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Link {
        next: Option<Box<Link>>,
    }
    let list = (1..128).fold(Link { next: None }, |next, _| Link { next: Some(next.into()) });
    assert_eq!(decode_value(&encode_value(&list).unwrap()), Ok(list));
}

#[test]
fn an_address_is_compact_unless_serde_buffers_it() {
    let address = IpAddr::from([10, 0, 0, 1]);
    assert_eq!(encode_value(&address).unwrap(), b"\x81\xa2V4\x94\x0a\x00\x00\x01");
    let both = (address, Tagged::Only { value: address });
    let bytes = encode_value(&both).unwrap();
    assert_eq!(bytes, b"\x92\xa810.0.0.1\x82\xa4type\xa4Only\xa5value\xa810.0.0.1");
    assert_eq!(decode_value(&bytes), Ok(both));
}

#[test]
fn values_that_would_read_back_differently_are_not_written() {
    assert_write_fails(Some(None::<u32>));
    assert_write_fails(vec![Some(())]);
    assert_write_fails(Some(serde_json::Value::Null));
    assert_write_fails(BTreeMap::from([(Some(None::<u8>), 1)]));
    assert_write_fails(Tagged::Only { value: 300_u128 });

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Small(u8),
        Large(u64),
        Address(IpAddr),
        Name(String),
        Alias(String),
    }
    assert_write_fails([Untagged::Large(5)]);
    assert_write_fails([Untagged::Name("10.0.0.1".into())]);
    assert_write_fails(Untagged::Alias("a".into()));

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Flattened {
        name: u8,
        #[serde(flatten)]
        extra: BTreeMap<String, u8>,
    }
    assert_write_fails(Flattened { name: 1, extra: [("name".into(), 2)].into() });
}

#[test]
fn fields_that_are_skipped_in_one_direction_fail_the_write() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct NeverRead {
        #[serde(skip_deserializing)]
        count: u8,
    }
    assert!(encode_value(&NeverRead { count: 0 }).is_ok());
    assert_write_fails(NeverRead { count: 1 });

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct NoDefault {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        items: Vec<u8>,
    }
    assert!(encode_value(&NoDefault { items: vec![1] }).is_ok());
    assert_write_fails(NoDefault { items: vec![] });

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Shifted(
        #[serde(default, skip_serializing_if = "Option::is_none")] Option<u8>,
        #[serde(default)] u8,
    );
    assert_write_fails(Shifted(None, 7));
}

#[test]
fn a_value_with_nondeterministic_output_encodes() {
    use std::collections::HashSet;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(from = "String", into = "String")]
    struct Scopes(HashSet<String>);

    impl From<String> for Scopes {
        fn from(text: String) -> Self {
            Self(text.split(' ').map(String::from).collect())
        }
    }

    impl From<Scopes> for String {
        fn from(scopes: Scopes) -> Self {
            Vec::from_iter(scopes.0).join(" ")
        }
    }

    for _ in 0..100 {
        let scopes = Scopes::from("read write".to_owned());
        assert_eq!(decode_value(&encode_value(&scopes).unwrap()), Ok(scopes));
    }
}

#[test]
fn an_integer_does_not_decode_as_an_enum_variant() {
    let error = decode_value::<Expression>(&encode_value(&0_u64).unwrap()).unwrap_err();
    assert!(error.contains("invalid type: integer `0`"), "{error}");
}
