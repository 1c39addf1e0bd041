//! Propagating `traceparent` from a message to the sends and publishes that it causes.

use onceward::{Envelope, Inbox, Result, SinkAnswer};

use crate::fixture::*;

const HEADER: &str = "traceparent";
const TRACE: &str = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01";

fn make_traced_envelope(id: &str) -> Envelope {
    make_envelope(id).with_header(HEADER, TRACE)
}

fn take_trace_headers(transport: MockTransport) -> Vec<Option<String>> {
    let to_text = |value: &[u8]| String::from_utf8_lossy(value).into_owned();
    transport.attempted.take().iter().map(|message| message.header(HEADER).map(to_text)).collect()
}

#[test]
fn a_handlers_sends_carry_its_messages_trace_unless_they_have_their_own() {
    let transport = MockTransport::accepting();
    let harness = TestHarness::new(move |builder| {
        builder.destination(DESTINATION, transport).inbox(Inbox::new(INBOX).on_any(
            |message, context| {
                let send = |id| Result::<_>::Ok(Envelope::new(message.id().child(id)?, ""));
                context.send(DESTINATION, send("plain")?)?;
                Ok(context.send(DESTINATION, send("own")?.with_header(HEADER, "own"))?)
            },
        ))
    });
    harness.accept_all([make_traced_envelope("a"), make_envelope("b")]);
    harness.run_until_idle();
    let expected = [Some(TRACE), Some("own"), None, Some("own")];
    assert_eq!(take_trace_headers(transport), expected.map(|trace| trace.map(str::to_owned)));
}

#[test]
fn a_trace_propagates_through_a_sink_and_a_hook_but_not_to_unrelated_sends() -> Result<()> {
    let transport = MockTransport::accepting();
    let harness = TestHarness::new(move |builder| {
        let sink_inbox = Inbox::new(INBOX).sink_match(
            |_| true,
            |_, context| {
                Ok(context
                    .send(DESTINATION, make_envelope("charge"))
                    .map(|()| SinkAnswer::Accepted)?)
            },
        );
        builder.inbox(sink_inbox).destination(DESTINATION, transport).on_retired(
            |retirement, tx| match retirement.message.id().as_str() {
                "charge" => Ok(tx.send(DESTINATION, make_envelope("receipt"))?),
                _ => Ok(()),
            },
        )
    });
    harness.transact(|tx| {
        tx.deliver(INBOX, make_traced_envelope("a").sent_at(tx.now()))?;
        tx.send(DESTINATION, make_envelope("unrelated"))
    })?;
    harness.run_until_idle();
    assert_eq!(
        take_trace_headers(transport),
        [Some(TRACE.to_owned()), None, Some(TRACE.to_owned())]
    );
    Ok(())
}

#[test]
fn a_handlers_publish_carries_its_trace_even_if_it_must_wait_for_a_subscriber() -> Result<()> {
    let transport = MockTransport::accepting();
    let harness = TestHarness::new(move |builder| {
        builder.destination(DESTINATION, transport).inbox(Inbox::new(INBOX).on_any(
            |message, context| {
                let event = Envelope::new(message.id(), "");
                Ok(context.publish_acknowledged(TOPIC, event, HOUR).map(drop)?)
            },
        ))
    });
    harness.accept_all([make_traced_envelope("waits")]);
    harness.run_until_idle();
    harness.transact(|tx| tx.subscribe(TOPIC, DESTINATION))?;
    harness.run_until_idle();
    harness.accept_all([make_traced_envelope("goes")]);
    harness.run_until_idle();
    assert_eq!(take_trace_headers(transport), vec![Some(TRACE.to_owned()); 2]);
    Ok(())
}

#[test]
fn tracestate_is_copied_only_together_with_its_traceparent() {
    let transport = MockTransport::accepting();
    let harness = TestHarness::new(move |builder| {
        builder.destination(DESTINATION, transport).inbox(Inbox::new(INBOX).on_any(
            |message, context| {
                context.send(DESTINATION, Envelope::new(message.id().child("inherited")?, ""))?;
                Ok(context
                    .send(DESTINATION, make_traced_envelope(message.id().child("own")?.as_str()))?)
            },
        ))
    });
    harness.accept_all(
        [make_traced_envelope("a"), make_envelope("b")]
            .map(|message| message.with_header("tracestate", "k=v")),
    );
    harness.run_until_idle();
    let sends = transport.attempted.take();
    let states: Vec<_> = sends.iter().map(|send| send.header("tracestate")).collect();
    assert_eq!(states, [Some(&b"k=v"[..]), None, None, None]);
}
