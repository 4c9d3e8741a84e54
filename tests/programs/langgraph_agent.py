"""A LangGraph agent with a shell, which ends with a structured report. It runs in the programs' environment."""

import subprocess
import sys

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import BaseModel


class Report(BaseModel):
    done: bool


@tool
def shell(command: str) -> str:
    """Run a shell command."""
    return subprocess.run(command, shell=True, capture_output=True, text=True, timeout=30, check=True).stdout


model = ChatOpenAI(model="policy", streaming=True)


def reply(state: MessagesState):
    is_first = len(state["messages"]) == 1
    bound = model.bind_tools([shell], tool_choice="required" if is_first else "auto")
    return {"messages": [bound.invoke(state["messages"])]}


graph = StateGraph(MessagesState).add_node(reply).add_node(ToolNode([shell]))
graph.add_edge(START, "reply").add_conditional_edges("reply", tools_condition).add_edge("tools", "reply")
messages = graph.compile().invoke({"messages": [("user", sys.stdin.read())]})["messages"]
if "--report" in sys.argv:
    print(repr(model.with_structured_output(Report).invoke([*messages, ("user", "Report.")])))
else:
    print(messages[-1].content)
